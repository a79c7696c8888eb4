"""`firedamp hunt`: draws episodes, follows up those that go wrong, and shrinks them."""
