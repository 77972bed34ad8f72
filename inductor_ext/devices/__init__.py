"""What differs between kinds of device. A device's module is imported at the first graph that needs it."""
