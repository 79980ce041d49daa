"""The Russian text of the generated ads and searches."""

# Each line is a parent category; each of its three subcategories has two nouns.
NOUNS = """
    Куртка Пальто Туфли Кроссовки Часы Серьги
    Смартфон Планшет Ноутбук Монитор Телевизор Наушники
    Диван Шкаф Холодильник Пылесос Дрель Ламинат
    Шины Диски Бампер Фара Магнитола Навигатор
    Коляска Автокресло Конструктор Кукла Комбинезон Сандалии
    Велосипед Самокат Палатка Спиннинг Гитара Синтезатор
    Седан Универсал Мотоцикл Скутер Фургон Прицеп
    Квартира Комната Дача Участок Гараж Склад
    Ремонт Уборка Перевозка Эвакуатор Репетитор Фотограф
    Щенок Котёнок Аквариум Клетка Корм Поводок
    Станок Компрессор Витрина Стеллаж Киоск Автомойка
    Водитель Курьер Продавец Кассир Сварщик Электрик
""".split()  # noqa: SIM905
PARENT_COUNT = 12
CATEGORIES_PER_PARENT = 3
NOUNS_PER_CATEGORY = 2

# A title has one word from each of the next three tables. Here the value is the word's effect on the ad's appeal.
CONDITIONS = {
    "новинка": 1.0, "оригинал": 0.7, "люкс": 0.4, "классика": 0.1,
    "стандарт": -0.1, "эконом": -0.4, "уценка": -0.7, "б/у": -1.0,
}  # fmt: skip
OFFERS = {
    "скидка": 1.0, "распродажа": 0.7, "доставка": 0.4, "торг": 0.1,
    "обмен": -0.1, "самовывоз": -0.4, "оптом": -0.7, "предоплата": -1.0,
}  # fmt: skip
# The value is the user's satisfaction after clicking an ad with that word.
SELLERS = {"гарантия": 1.0, "магазин": 0.6, "посредник": -0.6, "срочно": -1.0}

BRANDS = ["Вега", "Орион", "Заря", "Сокол", "Ладога", "Nordis", "Altex", "Kaiser", "Lumo", "Vento", "Ёлка", "Тайга"]

COLORS = ["Синий", "Чёрный", "Белый", "Красный", "Серый", "Зелёный"]
# Pairs that are hard to parse, as in the real files: bare numbers, commas and apostrophes inside values.
AD_PARAMS = ["", ", 1159:0", ", 88:'38'", ", 5:'Чехлы, сумки и ремни'", ", 184:'0 - 4 999'", ", 210:'O'Hara'"]
# Searches add ranges with bare keys, and lists whose later items lack their opening quote.
SEARCH_PARAMS = [
    "",
    ", 88:'38'",
    ", 593:{to:40000, from:3500}",
    ", 801:{to:'45', from:'30'}",
    ", 801:{from:'-40'}",
    ", 633:['Синий', Белый', Серый']",
]
