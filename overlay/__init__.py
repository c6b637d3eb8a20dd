"""Everything that trtllm-overlay adds to TensorRT-LLM; installed as `tensorrt_llm._overlay`."""
