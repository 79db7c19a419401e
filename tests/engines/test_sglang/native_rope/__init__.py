"""Lets SGLang's GPU wheel build a model on a CPU: name this as SGLANG_EXTERNAL_MODEL_PACKAGE.

On a platform that it does not know, SGLang runs the torch form of every layer. Its rotary
embedding still imports a kernel of vLLM's there, which that form never calls.
"""

from sglang.srt.layers.rotary_embedding import base

base._is_cpu = True
