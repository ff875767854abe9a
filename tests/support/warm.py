"""Imported last by each process from which ranks are forked. It does once what every rank would do again."""

import gc

# Megatron imports these only while it builds a model and an optimizer.
import megatron.core.models.gpt.experimental_attention_variant_module_specs
import megatron.core.models.mimo  # noqa: F401

import tests.support.ranks  # noqa: F401

# A collection in a rank would visit all that is imported, and so copy its pages.
gc.freeze()
