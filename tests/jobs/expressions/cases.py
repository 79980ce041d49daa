"""Expressions on the columns of `spark_reference.make_rows`. Each `«a¦b»` stands for both alternatives."""

import re

_EXACT_TEMPLATES = r"""
«1¦1L¦-128Y¦2S¦1.5D¦1.1F¦1e3¦1.50¦0.05¦1.5BD¦2147483648¦-2147483648¦-9223372036854775808¦9223372036854775808¦-0.0D¦- 1»
«'a\tb\\c\d\%\u00e9\101\''¦"a'b"¦r'a\d'¦'\uD83D\uDE00'¦TRUE¦date '2024-03-01'¦timestamp '2024-03-01 07:08:09'»
«ITEM.Id¦`item`.`tag LIST`[0]¦(item).id + 1¦item IS NULL»
«bytes IS NOT NULL¦isnull(pairs)¦isnotnull(x)¦if(flag, item, NULL)»
«i + j * 2 - n % 3¦i - j - n¦-i * -n¦n || 1 + 2¦n div 2 * 3¦NOT flag AND other_flag OR i > 0¦NOT i = j¦! flag»
x «=¦!=¦<¦<=¦>¦>=¦<=>» y
«i¦big¦f¦price¦number_text» «=¦<» «j¦x¦0.05¦'1'»
«s¦time_text» «<>¦>=» t
«d¦ts¦ntz» «==¦>» «time_text¦ts¦'2024-03-01'»
«flag = 1¦flag != n¦flag <=> 0¦flag = number_text¦flag < other_flag»
«i = NULL¦NULL <=> s¦price = wide¦i > f¦number_text > 1»
«i IS DISTINCT FROM j¦s IS NOT DISTINCT FROM t¦flag IS TRUE¦flag IS NOT FALSE¦flag AND NULL¦NULL OR flag»
«n¦x¦number_text» «BETWEEN 1 AND j¦NOT BETWEEN 0.5 AND 3¦IN (1, 2.5)¦NOT IN (1, NULL)¦IN (i, 0)¦IN ('1', 3)»
«i IN (0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, NULL)¦s IN ('a', '')¦d IN ('2024-03-01', '1970-01-01')»
«if(flag, i, x)¦if(flag, s, n)¦if(n = 7, string(x), t)¦if(flag, NULL, ints)¦nvl2(s, price, 1)¦ifnull(d, ts)¦nvl(i, 0.5)»
«CASE WHEN n > 2 THEN 'a' WHEN flag THEN s END¦CASE n WHEN 1 THEN 0.5 WHEN j THEN big ELSE 2 END»
«nullif(x, y)¦nullif(n, '1')»
coalesce(«tiny, small¦i, f¦s, n, 1.5¦NULL, flag¦words, array()¦ints, doubles¦int(number_text), n¦int(number_text), 0»)
«least¦greatest»(«x, y¦i, big, 2¦s, t¦price, n¦d, ts¦flag, NULL»)
«tiny¦i¦big¦f¦price¦number_text» «+¦*¦/» «tiny¦x¦2¦0.1»
«i - big¦big * big¦small - small¦f * f¦i + f¦f / f»
«wide * price¦wide / price¦price / wide¦wide + wide¦price - i¦i + NULL»
«i / j¦1 / price¦int(2) * price¦100L * price¦price * (2)»
«0.1 * i¦NULL / price¦price / NULL¦price * NULL¦big / 2.0¦1.0 / 3»
«coalesce(2) * price¦floor(2L) * price¦price * - 1¦price / 0.5¦int(wide / 3)¦big div -1»
«tiny % tiny¦i % j¦big % n¦x % y¦f % 2¦mod(i, 7)¦i div j¦big div j¦big div big¦tiny div 2¦number_text % 2»
pmod(«tiny, tinyint(n)¦i, j¦big, n¦x, y¦small, 7S»)
«-¦abs¦negative»(«tiny¦i¦big¦x¦price¦number_text»)
try_«add¦subtract¦multiply¦divide»(«i, j¦big, i¦big, big¦tiny, 100Y¦x, n»)
«floor¦ceil¦round»(«i¦big¦f¦x¦price¦wide¦number_text¦n / 2.0»)
round(«x¦f¦price¦powers¦i¦n / 8», «1¦2¦10»)
«ceiling¦sign¦isnan¦sqrt¦ln¦log¦log2¦log10»(«x¦i¦number_text»)
«ln(powers)¦log2(powers)¦log10(powers)¦log(3, powers)»
«log(y, x)¦pow(2, n)¦power(10, abs(n))¦pow(n, 2)¦int(2 * log2(1 + i / 1000))»
«cast¦try_cast»(«number_text¦x¦f¦big¦wide¦flag» AS «tinyint¦int¦long¦float¦double¦boolean¦decimal(4, 1)¦string»)
«cast¦try_cast»(«time_text¦d¦ts¦ntz» AS «date¦timestamp¦timestamp_ntz¦string»)
cast(«ts» AS «int¦bigint¦float¦double¦decimal(20, 3)»)
«timestamp(i)¦timestamp(big)¦timestamp(x)¦timestamp(price)¦smallint(x)¦smallint(number_text)¦bigint(price)¦float(price)»
«boolean(n)¦date(ts)¦double(big)¦tinyint(i)»
«string(price)¦i::tinyint::string¦cast(number_text AS decimal(38, 10))¦cast(i AS decimal)»
cast(«words¦doubles» AS «string¦array<int>»)
ts «+¦-» try_cast(duration_text AS interval hour to minute)
ts «+¦-» «try_cast(duration_text AS interval hour to second)¦interval 2 hours»
«concat(s, t, n)¦s || x¦concat(s)¦concat_ws('-', s, t)¦concat_ws('é,', words, n, NULL, words)¦concat_ws('', s, flag)»
«length¦lower¦upper¦trim¦ltrim¦rtrim»(«s¦x»)
«trim('a ', s)¦trim(LEADING '😀' FROM s)¦trim(TRAILING 'c,' FROM s)¦trim(BOTH '' FROM s)¦ltrim('a', s)¦rtrim('c', s)»
substring(s, «0¦2¦-2¦n¦i»«¦, 2¦, n¦, j¦, length(s) - 2»)
«substr(s FROM 2 FOR 3)¦left(s, 2)¦left(s, n)¦left(s, i)¦right(s, 2)¦right(s, n)¦right(s, i)¦left(big, 3)»
«substring_index¦split_part»(s, «','¦'😀'», «1¦2¦-1¦-2»)
«substring_index(s, '::', 1)¦substring_index(s, '::', -1)¦split_part(s, '::', 3)¦replace(s, '::', '$1')¦replace(s, 'a')»
«instr¦contains¦startswith¦endswith»(s, «'a'¦'é😀'»)
«contains¦startswith¦endswith»(s, «t¦''»)
«lpad¦rpad»(«s, 4¦s, 5, 'é'¦n, 2, '0'»)
s «LIKE¦NOT LIKE¦ILIKE» «'a%'¦'%b_'¦'_é_'¦'A\_b\%'¦'x_'¦''»
s RLIKE «'^a'¦'x$'¦'^.*$'¦r'^\d+$'¦r'\s'¦r'^\w+\W'¦'(?i)^a|k'¦'[^a-c,]{2,}'¦r'(?<!\d)\d(?!\d)'¦r'\\|\.'¦''¦r'[\d_-]'»
«regexp_like(s, 'b+?c')¦s NOT RLIKE 'a'¦s REGEXP '(?:ab|,)+c'»
regexp_extract(s, «r'D(\d+)'¦'(a)|(b)', 2¦'(.)$'¦'[a-z]*', 0¦r'(\d+)(?=:)'¦r'((?:19|20)\d\d)[-_/]?(0[1-9]|1[0-2])', 0»)
regexp_replace(«s¦t», «'[-:][01]$', ''¦'[^0-9]', ''¦'(a)(,)?', '$2$1$0'¦'^.', 'é'¦'(?<=a),', ';'¦'a$|b', '-'»)
split(s, «','¦'::'¦r'\.'¦r'\s+'¦'[,:]'¦'^a|(,)'¦',(?=,)'¦':(?=[a-z])'¦'(?<=a),'»)
split(substring(s, 2, length(s) - 2), ', (?=[0-9]+:)')
«array(i, x, NULL)¦array(s, n)¦array(1, 2)¦array(ints, ints)¦size(ints)»
«array_size(words)¦ints[0]¦words[n]¦ints[big]¦split(s, ',')[1]»
«element_at¦try_element_at»(words, «1¦-2¦9»)
slice(ints, «1¦3¦-2», «0¦2»)
array_«contains¦position»(«ints, n¦ints, 1L¦doubles, y¦words, t¦ints, x»)
array_«min¦max»(«ints¦doubles¦words¦array(d, NULL)»)
array_distinct(«ints¦words»)
transform(words, w -> double(substring_index(W, ':', -1)))
transform(words, «(s, i) -> concat(s, i, n)¦w -> size(filter(words, v -> v < w))»)
«transform(ints, e -> e * i)¦filter(ints, (e, k) -> e > k)¦exists(ints, e -> e > n)¦forall(words, w -> int(w) > 0)»
timestamp_seconds(«i¦x / 1e300¦price¦86400 * int(regexp_extract(s, 'H(\\d+)'))¦if(big > -9e12 AND big < 9e12, big, 0)»)
«timestamp_millis(i)¦timestamp_micros(big)¦unix_seconds(ts)¦unix_millis(ts)¦unix_micros(ts)¦unix_date(d)»
«unix_timestamp(ts)¦unix_timestamp(d)¦unix_timestamp(time_text)»
«from_unixtime(i)¦from_unixtime(big, 'yyyyMMdd')¦from_unixtime(i / 7)»
«to_date¦to_timestamp¦try_to_timestamp»(«time_text¦d¦ntz»)
to_timestamp(time_text, «'yyyy-MM-dd'¦'yyyyMMdd'¦'d/M/yyyy'»)
to_timestamp(time_text, «'yyyyMMddHHmmss'¦"yyyy-MM-dd'T'HH:mm:ss"¦'yyyy-MM-dd H:m:s.SSS'»)
«coalesce(to_date(time_text, 'dd/MM/yyyy'), to_date(time_text))¦try_to_timestamp(time_text, 'yyyy-M')»
date_format(«ts¦d¦ntz¦time_text», «'yyyy-MM-dd HH:mm:ss.SSS'¦'d/M H'»)
«year¦quarter¦month¦day¦dayofmonth¦dayofyear¦dayofweek¦weekday¦hour¦minute¦second»(«ts¦d¦time_text»)
«hour(ntz)¦year(ntz)¦datediff(ts, d)¦datediff(time_text, '2024-01-01')»
«date_add(d, i)¦date_sub(ts, tiny)¦d + n¦1 + d¦d - n»
"""
_APPROXIMATE_TEMPLATES = """
«exp¦log1p»(«x¦n¦powers»)
pow(«x¦y», «y¦0.5¦n»)
"""


def _expand_template(template):
    if match := re.search("«(.*?)»", template):
        prefix, suffix = template[: match.start()], template[match.end() :]
        return [text for option in match[1].split("¦") for text in _expand_template(prefix + option + suffix)]
    return [template]


def _expand_templates(templates):
    return [text for template in templates.strip().splitlines() for text in _expand_template(template)]


EXACT_CASES = _expand_templates(_EXACT_TEMPLATES)
# These may differ from Spark by one unit in the last place.
APPROXIMATE_CASES = _expand_templates(_APPROXIMATE_TEMPLATES)
