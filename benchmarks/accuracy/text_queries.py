"""Text queries for objects and scenes in UCF101's classes, in English, German and Chinese.

They are model-labeled: a language model wrote the queries and chose their relevant classes, from the class names.
"""

LANGUAGES = ("English", "German", "Chinese")
# Maps a description, in each of `LANGUAGES`, to the classes whose videos show it.
RELEVANT_CLASSES = {
    ("a swimming pool", "ein Schwimmbecken", "游泳池"): ("Diving",),
    ("a dog", "ein Hund", "一只狗"): ("WalkingWithDog",),
    ("a bicycle", "ein Fahrrad", "一辆自行车"): ("Biking",),
    ("a baby", "ein Baby", "一个婴儿"): ("BabyCrawling",),
    ("a bow and arrows", "Pfeil und Bogen", "弓箭"): ("Archery",),
    ("ocean waves", "Meereswellen", "海浪"): ("Surfing",),
    ("high above the clouds", "hoch über den Wolken", "云层之上的高空"): ("SkyDiving",),
    ("a boxing ring", "ein Boxring", "拳击台"): ("Punch",),
    ("a basketball court", "ein Basketballfeld", "篮球场"): ("Basketball", "BasketballDunk"),
    ("a woman's face, close up", "das Gesicht einer Frau, nah", "女人的脸部特写"): ("ApplyEyeMakeup", "ApplyLipstick"),
    ("a baseball field", "ein Baseballfeld", "棒球场"): ("BaseballPitch",),
    ("a trampoline", "ein Trampolin", "蹦床"): ("TrampolineJumping",),
    ("musical instruments", "Musikinstrumente", "乐器"): ("BandMarching",),
    ("a playground", "ein Spielplatz", "儿童游乐场"): ("Swing",),
}
# Nonsense, and descriptions that match no video.
NEGATIVE_QUERIES = (
    "asdf qwer",
    "xkcd zzzz 12345",
    "an elephant",
    "cooking pasta",
    "a steam train",
    "playing the piano",
    "a volcano erupting",
    "skiing",
    "a rocket launch",
    "a bowl of fruit",
    "ein Pinguin",
    "一架钢琴",
)
