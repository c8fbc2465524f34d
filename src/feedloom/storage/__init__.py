"""The engine's Redis keys, encodings and Lua scripts, and the executors that send commands."""
