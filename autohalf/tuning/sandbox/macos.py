"""macOS's sandbox, which refuses writes as Landlock does."""

from collections.abc import Sequence


def confined(command: list[str], writable: Sequence[str]) -> list[str]:
    # Paths go in as parameters, so that no character in one can change the profile.
    allowed = " ".join(f'(subpath (param "P{number}"))' for number in range(len(writable)))
    profile = f"(version 1) (allow default) (deny file-write*) (allow file-write* {allowed})"
    parameters = [word for number, path in enumerate(writable) for word in ("-D", f"P{number}={path}")]
    return ["/usr/bin/sandbox-exec", "-p", profile, *parameters, *command]
