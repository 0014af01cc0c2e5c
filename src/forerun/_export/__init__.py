"""Writes a model for other runtimes: llama.cpp, ONNX Runtime and ExecuTorch."""
