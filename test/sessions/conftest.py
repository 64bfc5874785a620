import pytest

from stridewise.sessions.compiling.compiler import Compiler


@pytest.fixture
def compiled(monkeypatch):
    """Every program that sessions compile."""
    programs, compile_ = [], Compiler.compile

    def recording(*arguments, **keywords):
        program = compile_(*arguments, **keywords)
        if program.plan.outputs:
            programs.append(program)
        return program

    monkeypatch.setattr(Compiler, "compile", recording)
    return programs
