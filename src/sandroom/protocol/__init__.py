"""The host end of the conversation with roomd."""
