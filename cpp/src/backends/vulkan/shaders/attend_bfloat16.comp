#extension GL_EXT_bfloat16 : require
#define Operand bfloat16_t
#define kOperandType kBfloat16
#include "attend_cooperative.glsl"
