"""The scripts' modules, and the Python API: `from qa_utils import load`."""

from qa_utils.api import Answerer, load
from qa_utils.errors import UserError

__all__ = ["Answerer", "UserError", "load"]
