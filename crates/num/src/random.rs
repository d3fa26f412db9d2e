//! Seeded random numbers, spelled out because a library may change its streams.

/// The next number of Steele, Lea and Flood's SplitMix64.
#[inline]
pub fn split_mix(state: &mut u64) -> u64 {
    *state = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let mixed = (*state ^ *state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    mixed ^ mixed >> 31
}

/// Draws from [`split_mix`], which starts at this seed.
pub struct SplitMix(pub u64);

impl SplitMix {
    #[inline]
    pub fn bits(&mut self) -> u64 {
        split_mix(&mut self.0)
    }

    /// # Panics
    /// Unless `limit` is positive.
    pub fn below<T: TryFrom<u64> + TryInto<u64>>(&mut self, limit: T) -> T {
        let drawn = limit.try_into().ok().map(|limit| self.bits() % limit);
        (drawn.and_then(|drawn| T::try_from(drawn).ok())).expect("a positive limit")
    }

    pub fn pick<T: Clone>(&mut self, items: &[T]) -> T {
        items[self.below(items.len())].clone()
    }
}

/// Marsaglia's generator: five words of xorshift and a counter.
pub struct Xorwow(pub [u32; 6]);

impl Xorwow {
    /// Six equal words stand for a seed, which each `lane` expands in its own way.
    pub fn resume(words: [u32; 6], lane: u64) -> Xorwow {
        if words != [words[0]; 6] {
            return Xorwow(words);
        }
        let mut counter = lane << 32 | u64::from(words[0]);
        Xorwow(words.map(|_| (split_mix(&mut counter) >> 32) as u32))
    }

    pub fn draw(&mut self) -> u32 {
        let [x, y, z, w, v, counter] = self.0;
        let t = x ^ x >> 2;
        self.0 = [
            y,
            z,
            w,
            v,
            v ^ v << 4 ^ t ^ t << 1,
            counter.wrapping_add(362_437),
        ];
        self.0[4].wrapping_add(self.0[5])
    }
}
