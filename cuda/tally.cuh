// What the kernels of the head share.
#pragma once
#include "common.cuh"

struct Tally { float max, sum, target, top; };

DEV float soft_cap(float logit, float cap) { return cap * tanhf(logit / cap); }
