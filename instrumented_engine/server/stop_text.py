"""Ends a stream of text at a stop string, which may span tokens."""


class StopFilter:
    def __init__(self, stops: list[str]) -> None:
        self.has_stopped = False
        self._stops = stops
        self._held = ""

    def feed(self, text: str) -> str:
        """What is safe to send. Text that may be the start of a stop string is held back."""
        text, self._held = self._held + text, ""
        if found := [text.index(stop) for stop in self._stops if stop in text]:
            self.has_stopped = True
            return text[: min(found)]
        for start in range(len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                text, self._held = text[:start], text[start:]
                break
        return text

    def flush(self) -> str:
        text, self._held = self._held, ""
        return text
