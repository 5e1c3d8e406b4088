"""The words that show a quote is not for drawing, in English and Chinese.

Losing wanted lettering is worse than sending too much, so a cue must stand right beside the quote,
and leave little doubt. The patterns ignore case unless they say otherwise.
"""

from typing import NamedTuple

from .quote import Reason


class Cue(NamedTuple):
    """It applies if all of its patterns do. Speech counts only in a prompt for a video."""

    reason: Reason | None  # None keeps the quote, whatever later rows say
    before: str = ""  # ends at the opening mark
    after: str = ""  # starts at the closing mark, and ends in " where the next quote begins
    text: str = ""  # is found in the quote
    unless: str = ""  # is not found in the sentence so far


def _any(words: str) -> str:
    """One of these words. An underscore stands for a space."""
    return f"(?:{'|'.join(words.split()).replace('_', ' ')})"


_WORDING = _any("words? text phrases? letters? labels? captions? slogans? titles? names?")
_WRITE = _any(
    "writ(?:e|ing) includ(?:e|ing) show(?:ing)? add(?:ing)? us(?:e|ing) draw display render print "
    "put say read contain spell"
)
_NOT = _any(
    r"no not never nor without avoid(?:ing)? exclud(?:e|ing) omit(?:ting)? instead_of rather_than"
)
_DO_NOT = rf"(?:\bnot|n['’]t|\bnever|\bwithout|\bavoid) {_WRITE}"
_ARTWORK = _any("painting sculpture statue masterpiece fresco woodblock_print artwork")
_WORK = _any(rf"{_ARTWORK} film movie anime series show game novel")
_FAMOUS = _any("famous iconic classic")
_ARTIST = _any(
    "Botticelli Dal[ií] Hokusai Hopper Klimt Magritte Michelangelo Monet Munch Picasso Rembrandt "
    "Rodin Van_Gogh Vermeer Vinci"
)
_OWNER = r"(?:(?-i:[A-Z])[\w.-]*(?: [\w.-]+){0,2}['’]s? )"
_IN_THE_STYLE = _any(
    r"(?:style|manner|vein|aesthetics?|look|mood|pose|posture|composition)_(?:of|from) "
    r"inspired_by reminiscent_of styled_(?:after|like) (?:homage|nod)_to [aà]_la "
    r"(?:scenes?|characters?|stills?)_from"
)
_LIKE = _any(r"like imitat\w+ mimic\w+ copying parod\w+ recreat\w+ echoing evoking")
_STYLE = _any("style styling look effect aesthetics? vibes? feel mood atmosphere technique pose")
_ARTIST_ZH = _any("罗丹 梵高 莫奈 蒙克 达·?芬奇 米开朗基罗 毕加索 维米尔 葛饰北斋 宫崎骏")
_WORK_ZH = _any("电影 动画 名画 画作 油画 雕塑 名作 作品")

# Things that carry text. In a sentence with one of them, "says" may be theirs.
_BEARER = (
    r"\b"
    + _any(
        r"\w*signs? signage signpost \w*boards? posters? banners? screens? displays? monitors? "
        r"text titles? captions? subtitles? headlines? labels? tags? stickers? cards? notes? "
        r"notices? letters? lettering messages? notifications? pages? papers? newspapers? books? "
        r"covers? menus? plaques? placards? plates? (?:t-)?shirts? hoodies? jerseys? aprons? "
        r"caps? hats? badges? mugs? cups? bottles? boxes box bags? cakes? flags? \w*mats? "
        r"tattoos? graffiti logos? neon marquee overlay graphics? ads? phones? bubbles? "
        r"balloons? inscriptions? engravings? slogans? writing written printed tombstones? "
        r"taglines? headings? headers? quotes? lines? sentences? descriptions? exhibition it"
    )
    + r"\b|牌|屏|字|报|横幅|气泡|对话框|纸|标语|标题|封面|写|展览"
)
_PERSON = _any(
    r"he she they \w*m[ae]n boys? girls? child children kids? person people lady guy mother father "
    r"mom dad grand(?:m|p|f)\w+ friends? narrator voice voice-?over host speaker character actor "
    r"actress teacher doctor chef guard captain pilot soldier officer detective reporter presenter "
    r"singer driver waiter waitress barista sailor astronaut robot crowd"
)
_ALOUD = _any(
    r"(?:shout|whisper|yell|ask|answer|exclaim|murmur|mutter|scream|respond|chant)(?:s|ed|ing) "
    r"repl(?:ies|ied|ying) sing(?:s|ing) to_sing speak(?:s|ing) narrates (?:call|crie)[sd]_out"
)
_SAYS = _any("says say said")
# What may follow the verb. Without the comma or colon, the quote could be part of the phrase.
_MANNER = (
    r"(?: \w+ly| back)?"
    r"(?:[,:]?| to (?:\w+ )?\w+,| (?:in|with) [\w ,]{1,30}(?:voice|tone|smile),| [\w ,]{1,40}:) ?"
)
_SPEAKER = rf",? (?:(?:the|an?) (?:\w+ )?)?{_PERSON} (?:{_SAYS}|{_ALOUD})\b"
_SENTENCE = r"(?-i:[a-z]).*[.!?…]$"

CUES = (
    Cue(Reason.NEGATED, rf"{_DO_NOT} (?:any |the |an? )?(?:{_WORDING}(?: like| such as)?:? )?"),
    # Not after "a" as in a no "PARKING" sign, and not before a number as in jersey no "7".
    Cue(
        Reason.NEGATED,
        rf"(?<!\ba )(?<![\w-]){_NOT}:? (?:any |the |an? )?(?:{_WORDING}(?: like| such as)?:? )?",
        text=r"^\D",
        unless=r"\bwhy not|\bor not",
    ),
    Cue(Reason.NEGATED, r"\b(?:no|without (?:an?|any)) (?:signs?|text) (?:say|read)ing "),
    Cue(Reason.NEGATED, r"(?:\bnegative(?: prompt)?|[负反]面提示词?|[负反]向提示词?) ?[:：] ?"),
    Cue(
        Reason.NEGATED,
        _any(
            "不要 不得 不能 不应 避免 请勿 切勿 无需 没有 不含 不带 "
            "不包含 不出现 而不是 而非 禁止(?=出现|使用)"
        )
        + r"(?:出现|写上?|包含|显示|添加|使用|带?有)?(?:任何)?(?:文字)?[:：]? ?",
    ),
    # From here on, words that announce lettering or a speech bubble settle it.
    Cue(None, rf"\b(?:{_WORDING}|reads?|reading|titled|labell?ed|written|spelling)[,:]? ?"),
    Cue(None, r"(?:[写印刻标绣题][着有]|写上|文字|标题|字样|字幕)[为是]?[:：]? ?"),
    Cue(None, after=r"[^.]*?(?<!no )(?<!without )\b(?:bubble|subtitle|caption)"),
    Cue(None, after=r"[^。]*?(?<!无)(?<!没有)(?<!不要)(?:气泡|字幕)"),
    Cue(None, after=r" (?:is |are )?(?:written|printed|painted|appears?|in [\w ]*(?:letter|font))"),
    Cue(None, after=r" (?:sign|logo|text|title|banner|label|lettering|poster)|的?(?:字|标志|招牌)"),
    Cue(
        Reason.REFERENCE,
        rf"\b{_IN_THE_STYLE} (?:the |an? )?{_OWNER}?(?:{_FAMOUS} )?(?:(?:\d+ )?{_WORK} )?",
        unless=r"\b(?:font|typeface|typography|lettering)\b",
    ),
    Cue(Reason.REFERENCE, rf"\b{_OWNER}(?:{_FAMOUS} )?{_ARTWORK},? ", unless=_BEARER),
    Cue(Reason.REFERENCE, rf"\b{_ARTIST}['’]s (?:{_FAMOUS} )?", unless=_BEARER),
    Cue(Reason.REFERENCE, rf"\b{_LIKE} (?:(?:the \w+ )?(?:in|from) ){_OWNER}?(?:the {_WORK} )?"),
    Cue(Reason.REFERENCE, rf"\b{_LIKE} (?:{_OWNER}|the (?:{_FAMOUS} )?{_WORK} )", unless=_BEARER),
    # In lower case or a title's, since a "BOOM!" effect is drawn.
    Cue(
        Reason.REFERENCE,
        r"\b(?:an?|the|that|with|in) (?:\w+,? ){0,2}",
        after=rf"[ -]{_STYLE}\b(?! like)",
        text=r"(?-i:[a-z])[^!]*$",
    ),
    Cue(Reason.REFERENCE, after=r"-(?:style|like|esque|inspired)\b", text=r"(?-i:[a-z])"),
    Cue(
        Reason.REFERENCE,
        rf"(?:模仿|致敬|仿照|灵感来自|风格类似于?|风格参考)[着了]?(?:{_ARTIST_ZH}的?)?(?:{_WORK_ZH})?",
    ),
    Cue(Reason.REFERENCE, rf"{_ARTIST_ZH}的?(?:著名)?(?:{_WORK_ZH})?", unless=_BEARER),
    Cue(Reason.REFERENCE, after=r" ?(?:的?(?:风格|画风)|般|式的|效果|质感)", text=r"^[^!！]{2,}$"),
    Cue(Reason.SPEECH, rf"\b(?:he|she|they) (?:\w+ly |then )?(?:{_SAYS}|{_ALOUD}){_MANNER}"),
    Cue(Reason.SPEECH, rf"\b{_ALOUD}{_MANNER}", unless=_BEARER),
    Cue(
        Reason.SPEECH,
        r"\b(?:continues|adds|voice \w+ing), |\(\w+ly\): ",
        text=_SENTENCE,
        unless=_BEARER,
    ),
    Cue(
        Reason.SPEECH,
        rf"\b{_PERSON}\b.*(?:(?<!that)(?<!which) {_SAYS}|, saying){_MANNER}",
        unless=_BEARER,
    ),
    Cue(
        Reason.SPEECH,
        rf"(?:\b(?:and|then|\w+ly) {_SAYS}{_MANNER}|\b{_SAYS} \w+ly[,:]? ?)",
        unless=_BEARER,
    ),
    Cue(Reason.SPEECH, rf"(?<!that)(?<!which) {_SAYS}[,:] ?", text=_SENTENCE, unless=_BEARER),
    Cue(
        Reason.SPEECH,
        rf"\b(?:{_PERSON}|dialog(?:ue)?|narration)(?: \w)?(?: \([^()]*\))?: ?",
        unless=rf"{_BEARER}|\b(?:on|above|behind|beside|over|under)\b",
    ),
    # A verb that leads to the next quote is that one's, unless the speech was broken off for it.
    Cue(Reason.SPEECH, after=rf'{_SPEAKER}(?!{_MANNER}")', unless=_BEARER),
    Cue(Reason.SPEECH, after=_SPEAKER, text=r"[,.!?…]$", unless=_BEARER),
    Cue(
        Reason.SPEECH,
        after=rf",? (?:{_SAYS}|{_ALOUD}) (?:the|an?) (?:\w+ )?{_PERSON}\b",
        unless=_BEARER,
    ),
    Cue(
        Reason.SPEECH,
        _any(
            "(?<![小传解学])说 喊 (?<![顾访疑学])问 回答 低语 吼 "
            "[说喊问答叫吼唱念笑]道 旁白 台词 对白 画外音"
        )
        + r"[着了]?[:：，]? ?",
        unless=_BEARER,
    ),
    Cue(Reason.SPEECH, after=r"[，,]?[他她][^，。]{0,6}[说喊问]道?[，。]", unless=_BEARER),
)

# JSON keys, written as lower-case words with spaces between them.
_TEXT = _any(
    r"texts? (?:sub_?)?titles? (?:sub_?)?head(?:line|ing|er)s? slogans? taglines? lettering "
    r"wording words? inscriptions? mottos? quotes? copy cta call_to_action speech_bubbles? "
    r"文字 文本 标题 文案 标语 字幕 口号 题字 字样"
)
_CONTENT = _any(
    r"contents? values? strings? lines? elements? overlays? main primary secondary top bottom left "
    r"right cent(?:er|re) en zh 内容"
)
_START = r"(?:^|(?<=[^a-z]))"
TEXT_KEY = rf"{_START}{_TEXT}(?: ?{_CONTENT})*(?: (?:on|in|to|at) .*)?$"
CONTENT_KEY = rf"^(?:{_CONTENT} ?)+$"  # it names text if the key around it does
# The value may be the text, or may describe the thing. A short one is taken for the text.
BEARER_KEY = (
    rf"{_START}{_any('signs? signage captions? labels? banners? dialog(?:ue)? 招牌 对白')}$"
)
_UNWANTED = _any("negatives? avoid exclude excluded forbidden no without")
_SOUND = _any("dialog(?:ue)?s? speech$ voice voiceover narration audio lyrics")
NEGATED_KEY = rf"{_START}{_UNWANTED}\b|负[面向]|避免|禁止"
SPEECH_KEY = rf"{_START}{_SOUND}\b|台词|对白|旁白|配音"
NO_VALUE = rf"^{_any('none null n/a no_text 无 没有 无文字')}\.?$"
