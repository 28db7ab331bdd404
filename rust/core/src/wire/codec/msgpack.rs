//! A MessagePack reader that borrows from its input, and reads token arrays without a branch per token.

use rmp::Marker;

use super::masks;
use crate::bits;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The bytes are not MessagePack, so nothing after them can be read.
    Broken,
    /// A well-formed value of another type.
    WrongType,
}

/// A scalar, or the head of a container.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Item<'a> {
    Nil,
    Unsigned(u64),
    Negative(i64),
    Text(&'a [u8]),
    Bytes(&'a [u8]),
    Array(usize),
    Map(usize),
    Other,
}

#[derive(Clone, Copy)]
pub struct Reader<'a> {
    pub rest: &'a [u8],
}

impl<'a> Reader<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { rest: bytes }
    }

    #[inline]
    fn bytes(&mut self, len: usize) -> Result<&'a [u8], Fault> {
        self.rest.split_off(..len).ok_or(Fault::Broken)
    }

    #[inline]
    fn word<const N: usize>(&mut self) -> Result<u64, Fault> {
        let mut word = [0; 8];
        word[8 - N..].copy_from_slice(self.bytes(N)?);
        Ok(u64::from_be_bytes(word))
    }

    #[inline]
    fn signed<const N: usize>(&mut self) -> Result<Item<'a>, Fault> {
        let unused = 64 - 8 * N;
        let value = (self.word::<N>()? << unused).cast_signed() >> unused;
        Ok(u64::try_from(value).map_or(Item::Negative(value), Item::Unsigned))
    }

    #[inline]
    fn sized<const N: usize>(&mut self, extra: usize) -> Result<&'a [u8], Fault> {
        let len = self.word::<N>()? as usize;
        self.bytes(len + extra)
    }

    /// Every element takes a byte, so a longer count is a lie and nothing is reserved for it.
    #[inline]
    fn count<const N: usize>(&mut self) -> Result<usize, Fault> {
        let count = self.word::<N>()? as usize;
        if count <= self.rest.len() { Ok(count) } else { Err(Fault::Broken) }
    }

    #[inline]
    pub fn item(&mut self) -> Result<Item<'a>, Fault> {
        let other = |_| Item::Other;
        match Marker::from_u8(*self.rest.split_off_first().ok_or(Fault::Broken)?) {
            Marker::Null => Ok(Item::Nil),
            Marker::FixPos(value) => Ok(Item::Unsigned(value.into())),
            Marker::FixNeg(value) => Ok(Item::Negative(value.into())),
            Marker::U8 => self.word::<1>().map(Item::Unsigned),
            Marker::U16 => self.word::<2>().map(Item::Unsigned),
            Marker::U32 => self.word::<4>().map(Item::Unsigned),
            Marker::U64 => self.word::<8>().map(Item::Unsigned),
            Marker::I8 => self.signed::<1>(),
            Marker::I16 => self.signed::<2>(),
            Marker::I32 => self.signed::<4>(),
            Marker::I64 => self.signed::<8>(),
            Marker::FixStr(len) => self.bytes(len.into()).map(Item::Text),
            Marker::Str8 => self.sized::<1>(0).map(Item::Text),
            Marker::Str16 => self.sized::<2>(0).map(Item::Text),
            Marker::Str32 => self.sized::<4>(0).map(Item::Text),
            Marker::Bin8 => self.sized::<1>(0).map(Item::Bytes),
            Marker::Bin16 => self.sized::<2>(0).map(Item::Bytes),
            Marker::Bin32 => self.sized::<4>(0).map(Item::Bytes),
            Marker::FixArray(count) => Ok(Item::Array(count.into())),
            Marker::Array16 => self.count::<2>().map(Item::Array),
            Marker::Array32 => self.count::<4>().map(Item::Array),
            Marker::FixMap(count) => Ok(Item::Map(count.into())),
            Marker::Map16 => self.count::<2>().map(Item::Map),
            Marker::Map32 => self.count::<4>().map(Item::Map),
            Marker::True | Marker::False => Ok(Item::Other),
            Marker::F32 => self.bytes(4).map(other),
            Marker::F64 => self.bytes(8).map(other),
            Marker::FixExt1 => self.bytes(2).map(other),
            Marker::FixExt2 => self.bytes(3).map(other),
            Marker::FixExt4 => self.bytes(5).map(other),
            Marker::FixExt8 => self.bytes(9).map(other),
            Marker::FixExt16 => self.bytes(17).map(other),
            Marker::Ext8 => self.sized::<1>(1).map(other),
            Marker::Ext16 => self.sized::<2>(1).map(other),
            Marker::Ext32 => self.sized::<4>(1).map(other),
            Marker::Reserved => Err(Fault::Broken),
        }
    }

    pub fn peek(mut self) -> Result<Item<'a>, Fault> {
        self.item()
    }

    /// Passes over so many whole values, and returns their bytes.
    pub fn skip(&mut self, mut values: usize) -> Result<&'a [u8], Fault> {
        let start = self.rest;
        while values > 0 {
            values = match self.item()? {
                Item::Array(count) => values + count,
                Item::Map(count) => values + 2 * count,
                _ => values,
            } - 1;
        }
        Ok(&start[..start.len() - self.rest.len()])
    }

    /// Takes the next value if it is nil.
    #[inline]
    pub fn nil(&mut self) -> bool {
        let is_nil = self.rest.first() == Some(&Marker::Null.to_u8());
        self.rest = &self.rest[usize::from(is_nil)..];
        is_nil
    }

    #[inline]
    pub fn text(&mut self) -> Result<&'a [u8], Fault> {
        if let Item::Text(text) = self.item()? { Ok(text) } else { Err(Fault::WrongType) }
    }

    #[inline]
    pub fn array(&mut self) -> Result<usize, Fault> {
        if let Item::Array(count) = self.item()? { Ok(count) } else { Err(Fault::WrongType) }
    }

    pub fn map(&mut self) -> Result<usize, Fault> {
        if let Item::Map(count) = self.item()? { Ok(count) } else { Err(Fault::WrongType) }
    }

    #[inline]
    pub fn unsigned<T: TryFrom<u64>>(&mut self) -> Result<T, Fault> {
        let Item::Unsigned(value) = self.item()? else { return Err(Fault::WrongType) };
        T::try_from(value).map_err(|_| Fault::WrongType)
    }

    /// The bits of any integer.
    #[inline]
    pub fn bits(&mut self) -> Result<u64, Fault> {
        match self.item()? {
            Item::Unsigned(value) => Ok(value),
            Item::Negative(value) => Ok(value.cast_unsigned()),
            _ => Err(Fault::WrongType),
        }
    }

    /// Appends the low 32 bits of the next `count` integers.
    pub fn tokens(&mut self, count: usize, tokens: &mut Vec<u32>) -> Result<(), Fault> {
        let start = tokens.len();
        tokens.resize(start + count, 0);
        let mut rest = &mut tokens[start..];
        while !rest.is_empty() {
            let done = self.small_unsigned(rest);
            // After an unusual value more are likely, and near the end there is no window left.
            let (streak, plain) = ((rest.len() - done).min(16), &mut rest[done..]);
            let (plain, later) = plain.split_at_mut(streak);
            rest = later;
            for token in plain {
                *token = self.bits()? as u32;
            }
        }
        Ok(())
    }

    /// Fills `tokens` while the values are unsigned and of at most 32 bits, and returns how many that was.
    #[inline]
    fn small_unsigned(&mut self, tokens: &mut [u32]) -> usize {
        let mut done = 0;
        while let Some(window) = self.rest.first_chunk::<{ WINDOW + 8 }>().filter(|_| done < tokens.len()) {
            let mut end = 0;
            for (at, token) in bits::each(starts(&window[..WINDOW])).zip(&mut tokens[done..]) {
                let word = u64::from_be_bytes(
                    *window[at..].first_chunk().expect("a window has eight bytes to spare"),
                );
                let Width { bits, mask } = WIDTHS[usize::from(window[at])];
                if mask == 0 {
                    self.rest = &self.rest[at..];
                    return done;
                }
                *token = word.rotate_left(bits) as u32 & mask;
                (end, done) = (at + bits as usize / 8, done + 1);
            }
            self.rest = &self.rest[end..];
        }
        done
    }
}

const WINDOW: usize = 64;

/// Where the values of a window begin, as far as they are small unsigned integers.
///
/// Widths follow no pattern, so branching on them is slow, and so is working out each in turn. Instead every
/// byte that looks like a marker is taken for one. The first that lies within a value is none, and so on.
#[inline]
fn starts(window: &[u8]) -> u64 {
    let find = |marker| masks::equal_to(window, marker);
    let (one, two, four) = (find(0xcc), find(0xcd), find(0xce));
    let mut markers = one | two | four;
    loop {
        let (longer, longest) = ((two | four) & markers, four & markers);
        let within = markers << 1 | longer << 2 | longest << 3 | longest << 4;
        match markers & within {
            0 => return !within,
            doubtful => markers ^= 1 << doubtful.trailing_zeros(),
        }
    }
}

/// The length of a small unsigned integer with its marker, and the mask of its value.
#[derive(Clone, Copy)]
struct Width {
    bits: u32,
    mask: u32,
}

static WIDTHS: [Width; 256] = {
    let mut widths = [Width { bits: 0, mask: 0 }; 256];
    let mut marker = 0;
    while marker < 0x80 {
        widths[marker] = Width { bits: 8, mask: 0x7f };
        marker += 1;
    }
    widths[0xcc] = Width { bits: 16, mask: 0xff };
    widths[0xcd] = Width { bits: 24, mask: 0xffff };
    widths[0xce] = Width { bits: 40, mask: u32::MAX };
    widths
};
