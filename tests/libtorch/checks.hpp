#pragma once

#include <c10/util/Logging.h>

#undef CHECK  // LibTorch's.
#include "support/checks.hpp"
