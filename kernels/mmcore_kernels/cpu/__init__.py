"""The native CPU back end: C++ kernels called through ctypes."""
