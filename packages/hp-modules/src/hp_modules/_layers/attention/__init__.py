"""Dense attention. Only `factory` is imported with the package, because the other files import Transformers."""
