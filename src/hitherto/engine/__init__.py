"""The point-in-time join: frames in, frames out. Numba loads with the first call, not with this package."""
