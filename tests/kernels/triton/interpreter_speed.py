"""Spares Triton's interpreter most of its time, without changing what a kernel computes."""


def patch_once_a_launch():
    """The interpreter swaps in its own `triton.language` at every call of a device function,
    although the swap lasts until the launch ends. Once for each module is enough."""
    from triton.runtime import interpreter

    patch, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    scopes = {}

    def patch_once(function):
        if function.__module__ not in scopes:
            scopes[function.__module__] = patch(function)
        return scopes[function.__module__]

    def fresh_launch(executor, *arguments, **options):
        scopes.clear()
        return launch(executor, *arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, fresh_launch
