"""The native codec needs its Python half, which a new process has yet to set up."""


def test_the_codec_names_what_is_missing_in_a_process_that_has_not_set_it_up(run_script):
    program = """
        import fractions
        from ray_asyncdag import _native
        try:
            _native.capture(fractions.Fraction(1, 3))
        except RuntimeError as error:
            print(error)
    """
    assert "hooks.set_up()" in run_script(program)
