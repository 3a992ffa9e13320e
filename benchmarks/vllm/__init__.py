"""cascadekv as vLLM's attention back end, beside vLLM's own."""
