"""`sw.Generator`: generating text from a decoder whose cache stays on the device."""
