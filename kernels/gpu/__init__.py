"""The Triton kernel set. With TRITON_INTERPRET=1 it also runs on host memory, in float32 and float16."""
