"""The Python half of the codec, which turns values into messages and back."""
