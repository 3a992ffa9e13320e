"""The numbers by which a traced graph names its plans."""

import itertools
import weakref

from .. import _core

#: No number is used twice.
PLANS: weakref.WeakValueDictionary[int, _core.Plan] = weakref.WeakValueDictionary()
_NUMBERS = itertools.count(2)  # A tracer takes 0 and 1 for constants, and would never generalize from them.


def register(plan: _core.Plan) -> int:
    number = next(_NUMBERS)
    PLANS[number] = plan
    return number
