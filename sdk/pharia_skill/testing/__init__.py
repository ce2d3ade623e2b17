"""Stand-ins for the host and for the writer, to test a skill as a plain function."""

from .dev.csi import DevCsi
from .dev.streaming_output import MessageRecorder, RecordedMessage
from .recording import RecordingCsi, ReplayCsi
from .scripted import ScriptedCsi
from .stub import StubCsi

__all__ = [
    "DevCsi",
    "MessageRecorder",
    "RecordedMessage",
    "RecordingCsi",
    "ReplayCsi",
    "ScriptedCsi",
    "StubCsi",
]
