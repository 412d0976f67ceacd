import pytest
from data.builders import BOX, picture, put, read, voc_pair

from rarebox.data.loading.load import load_dataset
from rarebox.errors import RareboxError

HEADER = "filename,class,xmin,ymin,xmax,ymax"


@pytest.mark.parametrize(
    "text",
    [
        "filename,width,height,class,xmin,ymin,xmax,ymax\na.jpg,100,80,cat,10,20,30,60",
        "filename,width,height,class,xmin,ymin,xmax,ymax\na.jpg,20,40,cat,10,20,30,60",
        "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name,image_width,image_height\n"
        "cat,10,20,20,40,a.jpg,100,80",
        "image_id,width,height,class_id,class_name,x,y,w,h\na,100,80,3,cat,10,20,20,40",
        "image,label,x_center,y_center,width,height\na.jpg,cat,20,40,20,40",
        "path\tlabel\tx1\ty1\tx2\ty2\n.\\a.jpg\tcat\t10\t20\t30\t60",
        "file,label,x0,y0,x1,y1,confidence\na.jpg,cat,10,20,30,60,1",
        '\ufeffAll;;\r\n\r\n"File name";Class;X min;Y min;X max;Y max;\r\n;;;\r\na.jpg; cat ;10,0;20,0;30,0;60,0;\r\n',
    ],
)
def test_the_header_says_what_the_columns_are(tmp_path, text):
    picture(tmp_path / "a.jpg")
    dataset = load_dataset(put(tmp_path / "labels.csv", text))
    assert dataset.samples[0].boxes.tolist() == [list(BOX)] and not dataset.problems
    assert read(tmp_path) == {"a.jpg": [("cat", BOX)]}


def test_files_are_splits_and_a_row_with_no_box_is_an_empty_image(tmp_path):
    for name in "abc":
        picture(tmp_path / "images" / f"{name}.jpg")
    put(tmp_path / "train_labels.csv", f'{HEADER}\na.jpg,"cat, wild",10,20,30,60\nb.jpg,,,,,\n{HEADER}\n')
    put(tmp_path / "test_labels.csv", f"{HEADER}\nc.jpg,cat,10,20,30,60")
    assert read(tmp_path) == {"images/a.jpg": [("cat, wild", BOX)], "images/b.jpg": []}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a.jpg,10,20,30,60,cat", "needs a header"),
        (HEADER, "no `annotations`"),
        (f"{HEADER}\na.jpg,cat,10,20,,60", ":2: the box's x1 is missing"),
        (f'{HEADER}\na.jpg,cat,10,20,"1,030",60', ":2: the box's x1 is '1,030'"),
        (f"{HEADER}\na.jpg,cat,10,5,20,30,60", ":2: has more cells"),
        (f"{HEADER}\n,cat,10,20,30,60", ":2: names no image"),
        (f"{HEADER}\na.jpg,cat,0.1,0.2,0.3,0.6", "fractions"),
        (f"{HEADER},score\na.jpg,cat,10,20,30,60,0.4", "detections"),
        (f"{HEADER},image_width,image_height\na.jpg,cat,10,20,30,60,200,160", "declares 200x160"),
    ],
)
def test_what_is_unclear_is_refused(tmp_path, text, cause):
    picture(tmp_path / "a.jpg")
    with pytest.raises(RareboxError, match=rf"labels\.csv.*{cause}"):
        load_dataset(put(tmp_path / "labels.csv", text))


def test_other_tables_in_a_folder_are_not_labels(tmp_path):
    voc_pair(tmp_path / "a.jpg")
    put(tmp_path / "counts.csv", "file_name,cat\na.jpg,1")
    put(tmp_path / "boxes.csv", f"{HEADER},score\na.jpg,dog,10,20,30,60,0.4")
    assert read(tmp_path) == {"a.jpg": [("cat", BOX)]}
