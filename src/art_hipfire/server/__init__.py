"""The HTTP app over a pipeline, and the two ways to reach it: in process, and on a port."""

from art_hipfire.server.app import create_app
from art_hipfire.server.client import in_process_client
from art_hipfire.server.listening import Listener
from art_hipfire.server.sessions import current_session, session_url, use_session

__all__ = ["Listener", "create_app", "current_session", "in_process_client", "session_url", "use_session"]
