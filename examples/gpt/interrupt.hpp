#pragma once

namespace gpt {

/// From now on, the first SIGINT or SIGTERM is only noted. The same signal again ends the process.
void catch_interrupts();

/// The signal that was noted, or 0.
int interrupt();

}  // namespace gpt
