// For a device that has one rounding mode for floats of all widths.
#define ROUNDS_ALL_WIDTHS_ALIKE
#include "attend_float16.comp"
