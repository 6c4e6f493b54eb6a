"""Takes out of Triton's interpreter the work that has no effect on a result, which is most of its time."""

import dataclasses

import triton.language as tl
from triton.runtime import interpreter


def speed_up():
    _patch_the_language_once_a_launch()
    _skip_unread_overflow_checks()
    _remember_numpy_types()
    _remember_block_types()
    _remember_tensor_shapes()


def _patch_the_language_once_a_launch():
    """The interpreter replaces all of `triton.language` anew at each call of a helper."""
    patch = interpreter._patch_lang
    launch = interpreter.GridExecutor.__call__
    patched = set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)

    def launch_anew(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang = patch_once
    interpreter.GridExecutor.__call__ = launch_anew


def _skip_unread_overflow_checks():
    """It repeats each integer sum and product in 64 bits, for an assertion that it makes only in debug mode."""
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)


def _remember_numpy_types():
    look_up = interpreter._get_np_dtype
    known = {}

    def numpy_type(dtype):
        if dtype.name not in known:
            known[dtype.name] = look_up(dtype)
        return known[dtype.name]

    interpreter._get_np_dtype = numpy_type


def _remember_block_types():
    """Each operation builds and checks the type of its result."""
    build = tl.block_type.__init__
    known = {}

    def copy_or_build(self, element_ty, shape):
        # As text, since a size of 16.0 equals 16 and must still be refused.
        key = element_ty.name, str([getattr(size, "value", size) for size in shape])
        if key not in known:
            build(self, element_ty, shape)
            known[key] = dict(vars(self))
        vars(self).update(known[key])

    tl.block_type.__init__ = copy_or_build


def _remember_tensor_shapes():
    """All of a tensor but its handle follows from its type."""
    build = tl.tensor.__init__
    known = {}

    def copy_or_build(self, handle, type):
        if type.name not in known:
            build(self, None, type)
            known[type.name] = dict(vars(self))
        vars(self).update(known[type.name], handle=handle)

    tl.tensor.__init__ = copy_or_build
