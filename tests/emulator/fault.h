#pragma once

namespace moegraph::emulator {

// From here on a bad access is explained, as by `fault`, before it ends the process.
void explain_signals();

}  // namespace moegraph::emulator
