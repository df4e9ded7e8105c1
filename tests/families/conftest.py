from tests.model.shortcuts import no_state_in_globals  # noqa: F401
