//! The virtual table `batch`, from which a statement reads its rows without a parameter for each cell.
#![expect(unsafe_code, reason = "rusqlite's traits for virtual tables are unsafe to implement")]

use std::borrow::Cow;
use std::ffi::{CStr, CString, c_int};
use std::sync::Arc;

use parking_lot::Mutex;
use rusqlite::vtab::{Context, Filters, IndexInfo, Module, VTab, VTabConnection, VTabCursor};
use rusqlite::{Connection, Error, Result, ToSql, ffi};

use crate::store::sql::Value;
use crate::store::sql::dialect::numbered;

const MOST_COLUMNS: usize = 16;

#[derive(Default)]
struct Cells {
    values: Vec<Value>,
    width: usize,
}

#[derive(Clone, Default)]
pub struct BatchTable(Arc<Mutex<Arc<Cells>>>);

impl BatchTable {
    pub fn add_to(connection: &Connection) -> Result<Self> {
        const MODULE: Module<Table> = Module::eponymous_only_module();
        let table = Self::default();
        connection.create_module(c"batch", &MODULE, Some(table.clone())).map(|()| table)
    }

    /// The table has these cells, row after row, while `read` runs.
    pub fn holding<T>(&self, values: Vec<Value>, width: usize, read: impl FnOnce() -> T) -> T {
        *self.0.lock() = Arc::new(Cells { values, width });
        let result = read();
        *self.0.lock() = Arc::default();
        result
    }
}

#[repr(C)]
struct Table {
    base: ffi::sqlite3_vtab,
    batch: BatchTable,
}

// SAFETY: the struct has C's layout, and starts with SQLite's own.
unsafe impl VTab<'_> for Table {
    type Aux = BatchTable;
    type Cursor = Cursor;

    fn connect(
        _: &mut VTabConnection,
        batch: Option<&BatchTable>,
        _: &[u8],
        _: &[u8],
        _: &[u8],
        _: &[&[u8]],
    ) -> Result<(Cow<'static, CStr>, Self)> {
        let schema = CString::new(format!("CREATE TABLE batch ({})", numbered("column", MOST_COLUMNS)))?;
        Ok((schema.into(), Self { base: Default::default(), batch: batch.cloned().unwrap_or_default() }))
    }

    /// It has no index, and is small beside any table, so the planner reads it once and looks up the others.
    fn best_index(&self, plan: &mut IndexInfo) -> Result<bool> {
        plan.set_estimated_rows(16);
        plan.set_estimated_cost(16.0);
        Ok(true)
    }

    fn open(&mut self) -> Result<Cursor> {
        Ok(Cursor { base: Default::default(), cells: self.batch.0.lock().clone(), row: 0 })
    }
}

#[repr(C)]
struct Cursor {
    base: ffi::sqlite3_vtab_cursor,
    cells: Arc<Cells>,
    row: usize,
}

// SAFETY: the struct has C's layout, and starts with SQLite's own.
unsafe impl VTabCursor for Cursor {
    fn filter(&mut self, _: c_int, _: Option<&str>, _: &Filters<'_>) -> Result<()> {
        self.row = 0;
        Ok(())
    }

    fn next(&mut self) -> Result<()> {
        self.row += 1;
        Ok(())
    }

    fn eof(&self) -> bool {
        self.row * self.cells.width >= self.cells.values.len()
    }

    fn column(&self, result: &mut Context, column: c_int) -> Result<()> {
        let cell = self.cells.values.get(self.row * self.cells.width + column as usize);
        result.set_result(cell.ok_or(Error::InvalidColumnIndex(column as usize))?.to_sql()?)
    }

    fn rowid(&self) -> Result<i64> {
        Ok(self.row as i64)
    }
}
