"""vLLM asks for the platform's name while it is half imported, so the class has a module of its own."""


def name():
    return "cpu_platform.platform.Platform"
