"""Importing this makes Triton's interpreter several times quicker, and changes nothing that it computes.

At each call of a device function the interpreter patches all of `triton.language` again, although a launch has just
done so. Once for each function is enough.
"""

import triton

if triton.knobs.runtime.interpret:
    from triton.runtime.interpreter import InterpretedFunction

    _patch_and_call = InterpretedFunction.__call__
    _called = set()

    def _call(self, *args, **kwargs):
        if self.fn in _called:
            return self.rewrite()(*args, **kwargs)
        _called.add(self.fn)
        return _patch_and_call(self, *args, **kwargs)

    InterpretedFunction.__call__ = _call
