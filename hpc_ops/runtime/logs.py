"""The `hpc_ops` logger: INFO reports each new plan, DEBUG each call."""

import logging

from hpc_ops.runtime.errors import SettingsError

logger = logging.getLogger("hpc_ops")
_handler: logging.Handler | None = None
_configured: tuple[str | None, str | None] = (None, None)


def configure(level: str | None, file: str | None) -> None:
    """With neither given, the logger is left to the application's own logging set-up."""
    global _handler, _configured
    if (level, file) == _configured:
        return
    handler: logging.Handler | None = None
    if file is not None:
        try:
            handler = logging.FileHandler(file, encoding="utf-8")
        except (OSError, ValueError) as error:
            raise SettingsError(f"hpc_ops: expected `log_file` to be writable: {error}") from None
    elif level is not None and not logging.getLogger().handlers:
        handler = logging.StreamHandler()
    if _handler is not None:
        logger.removeHandler(_handler)
        _handler.close()
    if handler is not None:
        handler.setFormatter(logging.Formatter("%(asctime)s %(name)s %(levelname)s %(message)s"))
        logger.addHandler(handler)
    _handler, _configured = handler, (level, file)
    logger.setLevel(level or ("INFO" if file else logging.NOTSET))
