// What the attention kernels use that is built once, with baseline flags.
#pragma once

#include "cpu/attention/backward_job.h"
#include "cpu/attention/forward_job.h"
#include "cpu/attention/pair_function.h"
#include "cpu/attention/row_reader.h"
#include "cpu/attention/visibility.h"
#include "cpu/interpreter/machine.h"
#include "cpu/kernels.h"
#include "cpu/matmul/rows.h"
#include "expr/evaluate.h"
