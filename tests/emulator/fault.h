#pragma once

namespace moegraph::emulator {

// From here on a bad access is explained, as by `fault`, before it ends the process.
void explain_signals();

// Tells the explanation whether to blame the host or a device.
void note_device_working(bool working);

}  // namespace moegraph::emulator
