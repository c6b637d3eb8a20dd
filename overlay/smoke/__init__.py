"""The GPU smoke suite. It runs inside an image, and its own process never imports tensorrt_llm."""
