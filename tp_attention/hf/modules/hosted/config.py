"""A config as one module is to see it."""


class ConfigOverride:
    """Reads as the config `base`, but for the given settings.

    The model's config itself cannot be changed: it is saved, and other models may share it.
    """

    def __init__(self, base: object, **settings: object) -> None:
        self._base = base
        vars(self).update(settings)

    def __getattr__(self, name: str) -> object:
        if name == "_base" or name.startswith("__"):  # a copy is asked before it is filled
            raise AttributeError(name)
        return getattr(self._base, name)
