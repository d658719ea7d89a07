"""The HTTP front of the mesh: OpenAI's routes and streaming."""
