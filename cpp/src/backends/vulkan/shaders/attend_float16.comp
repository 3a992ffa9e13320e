#define Operand float16_t
#define kOperandType kFloat16
#include "attend_cooperative.glsl"
