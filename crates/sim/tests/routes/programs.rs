//! Random programs that crowd their operands into a few KiB, so that most instructions overlap
//! others, and that mostly go on with a recent result, so that copies form chains.

// The path is the same for the fuzzer, which takes this file in by its own.
#[path = "tile.rs"]
mod tile;

use std::fmt::Write;

use fastrand::Rng;

use self::tile::{PARTITION, Tile};

/// The bytes of each partition that operands share, in SBUF and in PSUM.
const ARENA: usize = 4096;
/// The bytes of each tensor in HBM.
const TENSOR: usize = 256 << 10;
/// Past the arena: an identity of 16 and of 32 bits, indices, and room to move PSUM out through.
const IDENTITIES: [usize; 2] = [0x2000, 0x2200];
const INDICES: usize = 0x2400;
const SPARE: usize = 0x3000;
const DONE: &str = "semaphore=10 increment=16";

/// One core's share.
struct Writer<'a> {
    random: &'a mut Rng,
    blocks: String,
    streams: Vec<(&'static str, String)>,
    recent: Vec<Tile>,
    /// How many instructions have counted on the semaphore that orders them.
    counted: usize,
    /// Of every 16 instructions, so many do not wait for the one before.
    racing: usize,
}

impl Writer<'_> {
    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.random.usize(..choices.len())]
    }

    fn one_in(&mut self, count: usize) -> bool {
        self.random.usize(..count) == 0
    }

    /// `lines` are one instruction, with its extension if it has one.
    fn emit(&mut self, engine: &'static str, lines: String) {
        if self.random.usize(..16) >= self.racing {
            let wait = format!("nop wait=s3>={}", self.counted);
            self.streams.push((engine, wait));
        }
        self.streams.push((engine, lines + "\nnop update=s3++"));
        self.counted += 1;
    }

    fn block(&mut self, descriptor: String) {
        let id = self.counted;
        let _ = writeln!(self.blocks, "block q {id} semaphore=s8\n{descriptor}");
        let engine = self.pick(&["sp", "pool", "act"]);
        self.emit(engine, format!("trigger queue=q block={id}"));
    }

    fn count(&mut self) -> usize {
        let any = self.random.usize(1..=128);
        self.pick(&[1, 2, 8, 32, 64, 128, 128, any])
    }

    /// A place for a result.
    fn fresh(&mut self, memory: &'static str, rows: usize, len: usize, size: usize) -> Tile {
        let unit = self.pick(&[size, 32, 256, 256]);
        let offset = self.random.usize(..=(ARENA - len * size) / unit) * unit;
        let is_low = rows > 64 || !self.one_in(6);
        let first_row = if is_low { 0 } else { 64 };
        let tile = Tile {
            memory,
            first_row,
            rows,
            offset,
            len,
            size,
        };
        self.recent.push(tile);
        tile
    }

    fn any_fresh(&mut self) -> Tile {
        let rows = self.count();
        let len = self.count() * self.pick(&[1, 1, 2, 4]);
        let size = self.pick(&[2, 4]);
        self.fresh("sbuf", rows, len, size)
    }

    /// All or a part of a recent result, or now and then any bytes.
    fn old(&mut self, memory: Option<&str>) -> Tile {
        let mut tiles = self.recent.iter().rev().copied();
        let skipped = [0, 0, 0, 1, 2, 5][self.random.usize(..6)];
        let mut tiles = tiles
            .by_ref()
            .filter(|tile| memory.is_none_or(|name| tile.memory == name));
        let Some(mut tile) = tiles.nth(skipped) else {
            return self.any_fresh();
        };
        match self.random.usize(..12) {
            0 => tile.rows = self.random.usize(1..=tile.rows),
            1..=3 => {
                let skipped = self.random.usize(..tile.len);
                tile.offset += skipped * tile.size;
                tile.len = self.random.usize(1..=tile.len - skipped);
            }
            4 if tile.size == 4 => {
                tile.size = 2;
                tile.len = (2 * tile.len).min(512);
            }
            _ => {}
        }
        tile
    }

    fn like(&mut self, tile: Tile) -> Tile {
        self.fresh("sbuf", tile.rows, tile.len, tile.size)
    }

    /// A place for rows of `bytes` bytes in HBM: the variable, the offset and the pitch.
    fn in_hbm(&mut self, rows: usize, bytes: usize, writes: bool) -> (&'static str, usize, usize) {
        let name = match writes {
            true if !self.one_in(40) => self.pick(&["y", "y", "z", "s"]),
            _ => self.pick(&["x", "x", "x", "z", "s", "y"]),
        };
        let pitch = self
            .pick(&[bytes, bytes, bytes + 4, 1024, 2048])
            .clamp(bytes, 2048);
        let room = TENSOR - (rows - 1) * pitch - bytes;
        let any = self.random.usize(..=room) / 2 * 2;
        (name, self.pick(&[0, 256, 1024, any]).min(room), pitch)
    }

    fn far_side(&mut self, tile: Tile, writes: bool) -> String {
        let (name, offset, pitch) = self.in_hbm(tile.rows, tile.bytes(), writes);
        format!("{name}({offset})[{},{}:{pitch}]", tile.bytes(), tile.rows)
    }

    fn load(&mut self) {
        let tile = self.any_fresh();
        let Tile {
            rows, len, size, ..
        } = tile;
        let from = match self.random.usize(..8) {
            0 => format!("x(64)[{},{rows}:0]", tile.bytes()),
            // Two tiles side by side, as compilers load weights.
            1 if len.is_multiple_of(2) => {
                let half = tile.bytes() / 2;
                format!("x(0)[{half},2:{},{rows}:{half}]", rows * half)
            }
            2 => {
                let (name, offset, pitch) = self.in_hbm(len.min(128), rows * size, false);
                let tile = Tile {
                    len: len.min(128),
                    ..tile
                };
                let len = tile.len;
                let from = format!("{name}({offset})[{},{len}:{pitch}]", rows * size);
                let shape = format!("shape=[1,1,{len},{rows}] element_size={size}");
                self.recent.push(tile);
                return self.block(format!("transpose from={from} to={} {shape}", tile.side()));
            }
            _ => self.far_side(tile, false),
        };
        self.block(format!("copy from={from} to={}", tile.side()));
    }

    fn store(&mut self) {
        let tile = self.old(Some("sbuf"));
        let from = tile.side();
        let descriptor = match self.random.usize(..8) {
            0 => format!("copy from={from} to={}", self.like(tile).side()),
            1 => format!(
                "copy from={} to={}",
                self.far_side(tile, false),
                self.far_side(tile, true)
            ),
            2 => {
                let dtype = if tile.size == 2 {
                    "bfloat16"
                } else {
                    "float32"
                };
                let to = self.far_side(tile, true);
                format!("add from={from}:{dtype} from={to}:{dtype} to={to}:{dtype}")
            }
            3 if tile.len <= 128 => {
                let to = self.fresh("sbuf", tile.len, tile.rows, tile.size).side();
                let shape = format!(
                    "[1,1,{},{}] element_size={}",
                    tile.rows, tile.len, tile.size
                );
                format!("transpose from={from} to={to} shape={shape}")
            }
            _ => format!("copy from={from} to={}", self.far_side(tile, true)),
        };
        self.block(descriptor);
    }

    fn indirect(&mut self) {
        let gathers = self.random.bool();
        let tile = if gathers {
            self.any_fresh()
        } else {
            self.old(Some("sbuf"))
        };
        let Tile { rows, .. } = tile;
        let indices = format!("dst=sbuf(0,{INDICES})[1] partitions={rows}");
        if self.one_in(3) {
            // From data, and some of them out of bounds.
            let mask = self.pick(&[0x3f, 0x3f, 0xff]);
            let offset = self.old(Some("sbuf")).offset / 4 * 4;
            let src = format!("src=sbuf(0,{offset})[1] src_type=u32 op0=and scalar0={mask:#x}");
            self.emit(
                "dve",
                format!("tensor_scalar_bits {indices} dst_type=u32 {src}"),
            );
        } else {
            let (base, step) = (self.pick(&[0, 3, 127]), self.pick(&[0, 1]));
            let ramp = format!("ramp=[1] base={base} partition_step={step}");
            self.emit("pool", format!("iota {indices} dtype=i32 {ramp}"));
        }
        let (near, far, mode) = match gathers {
            true => ("dst", "src", "gather"),
            false => ("src", "dst", "scatter"),
        };
        let name = self.pick(&["z", "s", "y"]);
        let bound = if self.one_in(8) { "error" } else { "skip" };
        let run = tile.bytes();
        let far_side = format!(
            "{far}=var({name},0) {far}_run={run} {far}_loops=[{rows}:2048] {far}_bound={bound}(r0)"
        );
        let types = format!("src_type={0} dst_type={0}", tile.dtype());
        let compute = self.pick(&["", "", "compute=add"]);
        let extension = format!(
            "mode={mode} {far}_indices=sbuf(0,{INDICES}) index_partitions={rows} {compute}"
        );
        let dma = format!(
            "dma kind=indirect {} {far_side} {types} {DONE}",
            tile.dma(near)
        );
        self.emit("pool", format!("{dma}\ndma_extension {extension}"));
    }

    /// Data reaches a register, and from there an address, and now and then a branch, a wait or
    /// memory.
    fn through_register(&mut self) {
        let engine = self.pick(&["sp", "pool"]);
        let tile = self.old(Some("sbuf"));
        let access = "dtype=u32 counts=[1,1] steps=[1,1]";
        let offset = tile.offset / 4 * 4;
        self.emit(
            engine,
            format!("load data=[2] var=0 offset={offset} {access}"),
        );
        let mask = self.pick(&[0x3fc, 0x3fc, 0x3fc, 0x4, 0x4_03fc]);
        let and = "alu op=and dtype=u32 src0=r2 source=immediate";
        self.emit(engine, format!("{and} dst=r3 value={mask:#x}"));
        let loads = self.random.bool();
        let (near, far) = if loads {
            ("dst", "src")
        } else {
            ("src", "dst")
        };
        let len = self.pick(&[2, 64, 64, 256]);
        let tile = self.fresh("sbuf", 64, len, 2);
        let name = self.pick(&["z", "s", "y"]);
        let bound = self.pick(&["skip", "skip", "skip", "error"]);
        let run = tile.bytes();
        let far_side = format!(
            "{far}=var({name},r3) {far}_run={run} {far}_loops=[64:512] {far}_bound={bound}(r0)"
        );
        let dma = format!(
            "dma {far_side} {} src_type=u8 dst_type=u8 {DONE}",
            tile.dma(near)
        );
        self.emit(engine, format!("{dma}\ndma_extension"));
        let lines = match self.random.usize(..12) {
            0 => {
                let var = self.pick(&[0, 3, 4]);
                let offset = self.random.usize(..ARENA / 4) * 4;
                format!("store data=[2] var={var} offset={offset} {access}")
            }
            1 => {
                let label = 2 + self.counted;
                format!(
                    "{and} dst=r4 value=1
                    branch test=lt dtype=i32 src0=r4 value=0x1 target={label}
                    store data=[1] var=0 offset={offset} {access}\nlabel id={label}"
                )
            }
            // It holds the engine back by some turns, or not at all.
            2 => format!("{and} dst=r4 value=0x10\nnop wait=ge_register(s8,4)"),
            _ => return,
        };
        self.emit(engine, lines);
    }

    fn load_weights(&mut self, transposes: bool) -> (Tile, String) {
        let mut weights = self.old(Some("sbuf"));
        weights.len = weights.len.min(self.pick(&[1, 128, 128]));
        // Now and then the first or the second half of each word.
        let step = if weights.size == 4 && self.one_in(3) {
            2
        } else {
            1
        };
        weights.size /= step;
        weights.offset += 2 * self.random.usize(..step);
        // Weights that lie further apart are gathered into a copy.
        let spacing = self.pick(&[1, 1, 3]);
        let step = step * spacing;
        weights.len = weights.len.div_ceil(spacing);
        let Tile {
            first_row,
            rows,
            len,
            size,
            ..
        } = weights;
        let last = weights.offset + (len - 1) * size * step;
        let groups = if first_row == 0 { 15 } else { 12 };
        let fields = format!(
            "dtype={} rows={rows} columns={len} row_groups={groups} column_groups=15 transpose={}",
            weights.dtype(),
            u8::from(transposes)
        );
        self.emit(
            "pe",
            format!("load_weights src=sbuf({first_row},{last})[{len}:-{step}] {fields}"),
        );
        if self.one_in(8) {
            self.load();
        }
        (weights, fields)
    }

    fn in_psum(&mut self, rows: usize, len: usize, size: usize) -> Tile {
        let tile = Tile {
            first_row: 0,
            ..self.fresh("psum", rows, len, size)
        };
        self.recent.push(tile);
        tile
    }

    fn transpose(&mut self) {
        let (weights, fields) = self.load_weights(true);
        let dst = self
            .in_psum(weights.len, weights.rows, weights.size)
            .operand();
        let identity = format!("sbuf(0,{})[{}]", IDENTITIES[weights.size / 4], weights.rows);
        self.emit(
            "pe",
            format!("matmul dst={dst} src={identity} {fields} begin=1"),
        );
        self.copy();
    }

    /// One or two sums, which take turns.
    fn multiply(&mut self) {
        let mut moving = self.old(Some("sbuf"));
        moving.len = moving.len.min(self.pick(&[1, 3, 256, 256]));
        if moving.len > 3 && self.random.bool() {
            self.fresh("sbuf", moving.rows, 2, 2);
        }
        let (weights, fields) = self.load_weights(false);
        let sums = [(); 2].map(|()| self.in_psum(weights.len, moving.len, 4).operand());
        let turns = self.random.usize(1..=2);
        // Under bf16 weights, the first or the second half of each word.
        let step = moving.size.div_ceil(weights.size);
        for n in 0..self.pick(&[1, 2, 4, 6]) {
            let offset = moving.offset / weights.size * weights.size + 2 * (n / turns % step);
            let src = format!(
                "sbuf({},{offset})[{}:{step}]",
                weights.first_row, moving.len
            );
            let dst = &sums[1 - n % turns];
            let begin = u8::from(n < turns && !self.one_in(4));
            self.emit(
                "pe",
                format!("matmul dst={dst} src={src} {fields} begin={begin}"),
            );
            if self.one_in(3) {
                moving.offset = self.old(Some("sbuf")).offset;
            }
        }
        self.copy();
    }

    fn copy(&mut self) {
        let src = self.old(None);
        let dst = self.like(src);
        let half = dst.len / 2;
        let pattern = match self.random.usize(..8) {
            0 if dst.len.is_multiple_of(2) => format!("[{half},2:{}]", half + 16),
            1 if dst.len.is_multiple_of(2) => format!("[{half},2:0]"),
            2 => format!("[{}:2]", dst.len),
            _ => format!("[{}]", dst.len),
        };
        let dst = format!(
            "dst=sbuf({},{}){pattern} dst_type={}",
            dst.first_row,
            dst.offset,
            dst.dtype()
        );
        let engine = self.pick(&["dve", "act"]);
        self.emit(
            engine,
            format!("copy {dst} {} partitions={}", src.field("src"), src.rows),
        );
    }

    fn compute(&mut self) {
        let src = self.old(None);
        let other = Tile {
            rows: src.rows,
            len: src.len,
            first_row: 0,
            ..self.old(Some("sbuf"))
        };
        let dst = if self.one_in(4) { src } else { self.like(src) };
        let one = Tile {
            len: 1,
            size: 4,
            offset: dst.offset / 4 * 4,
            ..dst
        };
        let unary = format!("{} {}", dst.field("dst"), src.field("src"));
        let binary = format!(
            "{} {} {}",
            dst.field("dst"),
            other.field("src0"),
            src.field("src1")
        );
        let line = match self.random.usize(..10) {
            0 => format!(
                "memset dst={} dtype={} value=0x3f803f80",
                dst.operand(),
                dst.dtype()
            ),
            1 => format!("tensor_scalar op0=multiply scalar0=0.75 {unary}"),
            2 => format!(
                "reduce op=add dims=x {} {}",
                one.field("dst"),
                src.field("src")
            ),
            3 => {
                let predicate = format!("src0={} src0_type=u16", other.operand());
                format!(
                    "copy_predicated {} {predicate} {}",
                    dst.field("dst"),
                    src.field("src1")
                )
            }
            4 => format!("rng dst={} dtype=u32", Tile { size: 4, ..one }.operand()),
            5 => format!("tensor_scalar_reduce {unary} op0=add scalar0=1.0 op1=add accumulate=add"),
            6 => format!("read_vector_accumulator dst={} dtype=f32", one.operand()),
            7 if src.rows.is_multiple_of(32) => {
                let kept = self.pick(&[255, 3]);
                self.emit("dve", format!("load_selectors bytes=[{kept},5,255,1]"));
                format!("shuffle {unary}")
            }
            _ => format!("tensor_tensor op={} {binary}", self.pick(&["add", "max"])),
        };
        self.emit("dve", format!("{line} partitions={}", src.rows));
    }

    fn any_step(&mut self) {
        match self.random.usize(..400) {
            0..90 => self.load(),
            90..160 => self.store(),
            160..200 => self.copy(),
            200..220 => self.transpose(),
            220..240 => {
                self.load();
                self.transpose();
                self.multiply();
            }
            240..290 => self.multiply(),
            290..305 => self.indirect(),
            305..322 => self.through_register(),
            322..324 => {
                let (src, dst) = (self.pick(&[1, 3, 4]), self.pick(&[3, 4]));
                self.emit(
                    "pool",
                    format!("all_reduce op=add dtype=f32 src={src} dst={dst} count=700"),
                );
            }
            324 => {
                let faults = [
                    "nop wait=s77>=1",
                    "memset dtype=f32 partitions=2 dst=sbuf(127,0)[1]",
                ];
                let fault = self.pick(&faults);
                self.emit("dve", fault.into());
            }
            _ => self.compute(),
        }
    }

    /// Fills most of the arena with numbers, and makes the identities.
    fn begin(&mut self) {
        let filled = self.pick(&[0, 1000, ARENA, ARENA]);
        if filled > 0 {
            let to = format!("SB(0,0)[{filled},128:{PARTITION}]");
            self.block(format!("copy from=x(0)[{filled},128:1024] to={to}"));
        }
        let ramp = format!("sbuf(0,{SPARE})[128]");
        self.emit(
            "pool",
            format!("iota dst={ramp} dtype=i32 partitions=128 ramp=[128] partition_step=-1"),
        );
        for (offset, dtype) in IDENTITIES.into_iter().zip(["bf16", "f32"]) {
            let operands =
                format!("dst=sbuf(0,{offset})[128] dst_type={dtype} src={ramp} src_type=i32");
            self.emit(
                "dve",
                format!("tensor_scalar op0=eq {operands} partitions=128"),
            );
        }
    }

    /// Shows the arena in an output.
    fn end(&mut self, core: usize) {
        let words = ARENA / 4;
        let operands = format!(
            "dst=sbuf(0,{SPARE})[{words}] dst_type=u32 src=psum(0,0)[{words}] src_type=u32"
        );
        self.emit("dve", format!("copy {operands} partitions=128"));
        for (n, offset) in [0, SPARE].into_iter().enumerate() {
            let to = format!("arena({})[{}]", (2 * core + n) * 128 * ARENA, 128 * ARENA);
            self.block(format!(
                "copy from=SB(0,{offset})[{ARENA},128:{PARTITION}] to={to}"
            ));
        }
    }

    fn on_every_engine(&mut self, lines: &str) {
        let engines = ["pe", "act", "pool", "dve", "sp"];
        self.streams
            .extend(engines.map(|engine| (engine, lines.to_owned())));
    }
}

pub fn any(random: &mut Rng) -> String {
    let cores = random.usize(1..=2);
    let elements = TENSOR / 2;
    let mut text = format!(
        "opentrn-asm 1\ntarget trn2\ninput x bfloat16[{elements}]\ninput w bfloat16[{elements}]
        output y bfloat16[{elements}]\noutput z bfloat16[{elements}] alias=w
        output arena uint8[{}]\n",
        2 * cores * 128 * ARENA
    );
    for core in 0..cores {
        let mut writer = Writer {
            random,
            blocks: String::new(),
            streams: Vec::new(),
            recent: Vec::new(),
            counted: 0,
            racing: 0,
        };
        writer.begin();
        writer.on_every_engine("engine_barrier\nlabel id=1");
        writer.racing = writer.pick(&[0, 0, 2, 16]);
        (0..writer.random.usize(1..60)).for_each(|_| writer.any_step());
        // Later rounds find every wait met, and all race.
        let rounds = writer.pick(&[1, 1, 3]);
        writer.on_every_engine(&format!(
            "alu op=add dtype=i32 dst=r1 src0=r1 source=immediate value=1
            branch test=lt dtype=i32 src0=r1 value={rounds:#x} target=1\nengine_barrier"
        ));
        writer.racing = 0;
        if !writer.one_in(4) {
            writer.end(core);
        }
        let _ = writeln!(
            text,
            "core {core}\nvariable s tmp-buf size={TENSOR}\nqueue q"
        );
        text += &writer.blocks;
        for (engine, lines) in writer.streams {
            let _ = writeln!(text, "engine {engine}\n{lines}");
        }
    }
    text
}
