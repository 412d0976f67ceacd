import rarebox


def test_a_model_learns_common_and_rare_shapes(good_model, scenes):
    scores = rarebox.eval(good_model, scenes.test)
    assert scores["base"]["AP50"] > 90
    assert scores["novel"]["AP50"] > 80


def test_tiny(tiny_model, scenes):
    print(rarebox.eval(tiny_model, scenes.test))
