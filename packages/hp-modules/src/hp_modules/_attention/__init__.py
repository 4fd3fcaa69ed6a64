"""GQAAttention's parts. They import Transformers, so nothing imports them until one of its models is met."""
