// Whatever the compiler targets by default: SSE2 on x86-64.
#pragma once

constexpr int kVectorBytes = 16;
constexpr int kPanelVectors = 4;
constexpr int kAccumulators = 8;
