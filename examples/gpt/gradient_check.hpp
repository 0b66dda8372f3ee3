#pragma once

#include "flags.hpp"

namespace gpt {

/// Compares each parameter's gradient, as the sharded optimizer sums it, with the slope of the loss
/// in a random direction. Prints a line for each, and returns whether all agree.
bool check_gradients(const Flags& flags);

}  // namespace gpt
