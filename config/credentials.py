"""A process's tokens and certificates, which follow their files while it runs."""

import logging
import ssl
from collections.abc import Callable
from pathlib import Path

from .certificates import Identity, trusting
from .loader import SettingsError
from .settings import ListenerSettings, Settings
from .tokens import Keyring, load_keyring

logger = logging.getLogger(__name__)


class Credentials:
    """Read each attribute afresh for each connection: another thread replaces them. With none, all is open."""

    def __init__(self, keyring: Keyring | None = None) -> None:
        self.keyring = keyring
        self.identity: Identity | None = None  # for listening, and for dialling as a broker
        self.trust: ssl.SSLContext | None = None  # for dialling as a client


class FileCredentials(Credentials):
    """Raises SettingsError at first. Later, a file that is wrong is logged and changes nothing."""

    def __init__(self, settings: ListenerSettings) -> None:
        super().__init__()
        self._settings = settings
        self._objection: str | None = None
        self._sources: list[_Source] = []
        if isinstance(settings, Settings) and (token_file := settings.token_file):
            self._sources.append(_Source([token_file], lambda: self._load_tokens(token_file, settings)))
        if files := [file for file in (settings.tls_cert, settings.tls_key, settings.tls_ca) if file]:
            self._sources.append(_Source(files, self._load_certificates))

    @property
    def has_files(self) -> bool:
        return bool(self._sources)

    def refresh(self) -> None:
        """Call it every second or so, off the event loop."""
        for source in self._sources:
            source.refresh()

    def _load_tokens(self, file: Path, settings: Settings) -> None:
        keyring = load_keyring(file)
        needed = len(settings.peers) > 1 or settings.join or (self.keyring and self.keyring.peer_secrets)
        if needed and not keyring.peer_secrets:
            raise SettingsError(
                f"the token file {file} has no peer_secret, by which brokers know each other: "
                'begin it with peer_secret = "...", the same on every broker'
            )
        self.keyring = keyring

    def _load_certificates(self) -> None:
        settings, identity, objection = self._settings, None, None
        trust = trusting(settings.tls_ca)
        if settings.tls_cert and settings.tls_key:
            identity = Identity(settings.tls_cert, settings.tls_key, settings.tls_ca)
        if identity and isinstance(settings, Settings) and (objection := identity.objection(settings.address.host)):
            problem = (
                f"other brokers would refuse {settings.tls_cert} ({objection}): it must be current, name "
                f"{settings.address.host}, be signed by --tls-ca, and allow both serverAuth and clientAuth"
            )
            if self.identity and not self._objection:
                raise SettingsError(problem)
            logger.warning("%s", problem)  # a lone broker's clients may know it by another name or authority
        self.identity, self.trust, self._objection = identity, trust, objection


class _Source:
    """Files that are loaded together, once a change to them has stood still, so that none is read half written."""

    def __init__(self, files: list[Path], load: Callable[[], None]) -> None:
        self._files = files
        self._load = load
        self._loaded = self._seen = self._contents()
        load()

    def refresh(self) -> None:
        before, self._seen = self._seen, self._contents()
        if self._seen != before or self._seen == self._loaded:
            return
        self._loaded = self._seen
        try:
            self._load()
        except SettingsError as error:
            logger.error("keeping the credentials that are in use: %s", error)
        else:
            logger.info("reloaded %s", ", ".join(map(str, self._files)))

    def _contents(self) -> list[bytes | None]:
        return list(map(_read, self._files))


def _read(file: Path) -> bytes | None:
    try:
        return file.read_bytes()
    except OSError:
        return None
