"""The scripts' modules, and the Python API: `from qa_utils import load`."""

from qa_utils.api import Answerer, load
from qa_utils.errors import UserError
from qa_utils.hub import push_to_hub

__all__ = ["Answerer", "UserError", "load", "push_to_hub"]
