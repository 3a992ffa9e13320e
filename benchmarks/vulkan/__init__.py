"""The Vulkan back end beside ggml's Vulkan flash attention."""
