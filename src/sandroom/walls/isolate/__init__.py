"""The host side of an isolate. guest/isolate is the other end, and js/ the same for JavaScript."""
